import torch
from torch._inductor import ir

from lockstep.kernels.library import declare, library


def test_compiling_an_op_does_not_print_the_graph_before_it(monkeypatch):
    """The text doubles with every residual. Inductor makes it once in a process for each op, so these are new."""
    for name in "test_early", "test_late":
        declare(f"{name}(Tensor a, Tensor b) -> Tensor")(lambda a, b: torch.empty_like(a))
        library.impl(name, torch.add, "CPU")
    printed = []
    for method in "__str__", "__repr__":
        monkeypatch.setattr(ir.ExternKernel, method, lambda kernel: printed.append(kernel) or "")

    @torch.compile(fullgraph=True, options={"fx_graph_cache": False})
    def quadruple(x):
        x = torch.ops.lockstep.test_early(x, x)
        return torch.ops.lockstep.test_late(x, x)

    assert quadruple(torch.ones(3)).tolist() == [4, 4, 4]
    assert not printed
