"""CHGNet, an interatomic potential whose package ships its weights, with no declared result."""

import copy

import jax
import numpy as np
import pytest

from jaxcb import torch_callback

from support import assert_close
from twins import parameters_of, to_jax, torch

# Its packages warn as they are imported.
pytestmark = pytest.mark.filterwarnings("ignore")


class Crystal(torch.nn.Module):
    """A displaced cell of rock salt, whose neighbours are those of the first positions."""

    def __init__(self):
        from chgnet.model import CHGNet
        from pymatgen.core import Lattice, Structure

        super().__init__()
        self.model = CHGNet.load(use_device="cpu", verbose=False).eval()
        cell = Lattice(2.8 * (1 - np.eye(3)))
        structure = Structure(cell, ["Na", "Cl"], [[0.02, 0, 0.01], [0.5, 0.47, 0.52]])
        self.graph, self.start = self.model.graph_converter(structure), structure.cart_coords

    def forward(self, positions, task: str):
        graph = copy.copy(self.graph)
        graph.lattice = graph.lattice.detach()
        graph.atom_frac_coord = positions @ torch.linalg.inv(graph.lattice)
        found = self.model([graph], task=task)
        energy = found["e"][0] * len(positions)
        return (energy, found["f"][0]) if "f" in task else energy


@pytest.fixture(scope="module")
def crystal():
    return Crystal()


@pytest.mark.parametrize("is_frozen", [True, False])
def test_the_energy_the_forces_and_a_hessian(crystal, is_frozen):
    net, x = torch_callback(crystal), np.float32(crystal.start)
    params = {} if is_frozen else parameters_of(crystal)
    tensor = torch.tensor(x, requires_grad=True)
    energy, forces = to_jax(crystal(tensor, "ef"))
    hessian = torch.autograd.functional.hessian(lambda x: crystal(x, "e"), tensor)
    assert np.abs(forces).max() > 0.01

    def potential(x):
        return net(params, x, "e")

    assert_close(net(params, x, "ef"), (energy, forces), 1e-4)
    assert_close(jax.jit(jax.value_and_grad(potential))(x), (energy, -forces), 1e-3)
    assert_close(jax.jit(jax.hessian(potential))(x), to_jax(hessian), 1e-3)
