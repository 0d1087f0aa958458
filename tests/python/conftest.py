import gc
import os
import shutil
import subprocess
from pathlib import Path

import mxfour
import pytest
import torch
from mxfour._ckpt import find_program
from support import missing

# On a GPU, transformers would fetch kernels for the models that the tests hold ours against.
os.environ.setdefault("USE_HUB_KERNELS", "0")

# Threads that wait for one another spin, so the workers divide the cores.
if workers := int(os.environ.get("PYTEST_XDIST_WORKER_COUNT", "0")):
    torch.set_num_threads(max(1, torch.get_num_threads() // workers))
    os.environ["OMP_NUM_THREADS"] = str(torch.get_num_threads())

DATA = Path(os.environ.get("MXFOUR_TEST_DATA", Path(__file__).parents[3] / "shared" / "data"))


def pytest_collection_finish():
    gc.freeze()  # all that has been imported, which every full collection would walk


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a GPU")


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    """Each device, with its default kernels."""
    return torch.device(request.param)


@pytest.fixture(
    params=[
        "amx",
        "avx512bf16",
        "avx512",
        "avx2",
        "portable",
        *(pytest.param(name, marks=pytest.mark.gpu) for name in ("sm90", "sm80")),
    ]
)
def path(request):
    """Forces each family of kernels in turn, and gives its device."""
    device = torch.device("cuda" if request.param.startswith("sm") else "cpu")
    if request.param not in mxfour.available_kernels(device):
        pytest.skip(f"this machine cannot run {request.param}")
    with mxfour.use_kernels(request.param):
        yield device


@pytest.fixture(scope="session")
def data():
    if not DATA.is_dir():
        missing("the reference data; set MXFOUR_TEST_DATA")
    return DATA


@pytest.fixture(scope="session")
def small_gpt_oss(tmp_path_factory):
    """A generated checkpoint. Tests that change it take `scratch_gpt_oss`."""
    from mxfour.models.generated import write_small_gpt_oss

    folder = tmp_path_factory.mktemp("small-gpt-oss")
    write_small_gpt_oss(folder)
    return folder


@pytest.fixture
def scratch_gpt_oss(small_gpt_oss, tmp_path):
    return Path(shutil.copytree(small_gpt_oss, tmp_path / "model"))


@pytest.fixture
def ckpt():
    program = find_program()

    def run(*words, status=0, **options):
        done = subprocess.run(
            [program, *map(str, words)], capture_output=True, text=True, check=False, **options
        )
        assert done.returncode == status, done.stdout + done.stderr
        return done.stdout + done.stderr

    return run


@pytest.fixture
def llama_cpp():
    if not shutil.which("llama-debug"):
        missing("llama.cpp on the PATH")


@pytest.fixture
def out(tmp_path):
    (tmp_path / "out").mkdir()
    return tmp_path / "out" / "a.gguf"
