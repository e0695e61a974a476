"""The measurements behind `lockstep bench`."""
