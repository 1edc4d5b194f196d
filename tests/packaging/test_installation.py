"""What importing loads, the choice of instruction set, and show_config."""

import platform
import re
import shutil
import sys
from pathlib import Path

import pytest

import fastnorm
from fastnorm._cpu import driver, isa, threads
from tests.support.interpreters import CHECKOUT, each_installation

USABLE = [name for name in isa.built() if name in isa.supported()]
PRINT_ISA = "from fastnorm._cpu import driver; print(driver.current_isa())"
ONE_CALL = "import fastnorm; fastnorm.layer_norm([1.0, 2.0])"


@each_installation
def test_importing_loads_no_framework_and_binds_no_openmp_runtime(python):
    code = """
        import sys
        import fastnorm

        assert "fastnorm._cpu.threads" not in sys.modules
        fastnorm.layer_norm([1.0, 2.0])
        assert not {"torch", "cupy", "ml_dtypes", "Cython"} & sys.modules.keys()
    """
    python.run(code)


def test_the_fastest_instruction_set_is_the_default():
    assert CHECKOUT.run(PRINT_ISA, FASTNORM_ISA="").strip() == USABLE[-1]


@pytest.mark.parametrize("name", USABLE)
def test_a_forced_instruction_set_is_the_only_one_loaded(name):
    code = """
        import sys, fastnorm.capi
        # Cython also files each module under the name of the source that the builds share.
        names = {m.__name__ for key, m in sys.modules.items() if "_cpu.kernels." in key}
        print(*sorted(name.rpartition(".")[2] for name in names))
    """
    output = CHECKOUT.run(code, PRINT_ISA, FASTNORM_ISA=f" {name.upper()}")
    modules = "double", "requantize", "rescale", "series", "single"
    assert output.split() == [*(f"{name}_{module}" for module in modules), name]


@pytest.mark.parametrize("arguments", [("-c", ONE_CALL), ("-m", "fastnorm")])
def test_an_unknown_instruction_set_is_named(arguments):
    with pytest.raises(ChildProcessError, match=r"=sse9 cannot be used: .* baseline, avx2, avx512"):
        CHECKOUT.command(*arguments, FASTNORM_ISA="sse9")


@pytest.mark.parametrize(
    ("lacking", "reason"), [("supported", "processor runs only"), ("built", "was built only for")]
)
def test_an_instruction_set_that_cannot_run(lacking, reason, monkeypatch):
    monkeypatch.setattr(isa, "supported", lambda: isa.NAMES)
    monkeypatch.setattr(isa, "built", lambda: isa.NAMES)
    monkeypatch.setattr(isa, lacking, lambda: ("baseline", "avx2"))
    monkeypatch.setenv("FASTNORM_ISA", "")
    assert isa.chosen() == "avx2"
    monkeypatch.setenv("FASTNORM_ISA", "avx512")
    with pytest.raises(RuntimeError, match=f"{reason} baseline, avx2$"):
        isa.chosen()


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc/cpuinfo")
def test_the_processor_check_agrees_with_linux():
    flags = Path("/proc/cpuinfo").read_text().split() if platform.machine() == "x86_64" else []
    avx2 = {"avx2", "fma", "f16c"} <= set(flags)
    avx512 = avx2 and {"avx512f", "avx512bw", "avx512dq", "avx512vl"} <= set(flags)
    assert isa.supported() == isa.NAMES[: 1 + avx2 + avx512]


def test_show_config(capsys):
    fastnorm.show_config()
    shown = dict(
        re.split(" {2,}", line, maxsplit=1) for line in capsys.readouterr().out.splitlines()
    )
    assert shown["fastnorm"] == fastnorm.__version__
    assert shown["instruction set"] == f"{driver.current_isa()} (built: {', '.join(isa.built())})"
    assert shown["OpenMP"].startswith("yes" if threads.openmp_version else "no")
    assert shown["threads"] == str(fastnorm.get_num_threads())
    assert shown["GPU"]


def test_the_module_prints_the_configuration():
    output = CHECKOUT.command("-m", "fastnorm", FASTNORM_ISA=USABLE[0], OMP_NUM_THREADS=1)
    assert re.search(rf"^instruction set +{USABLE[0]} .*^threads +1$", output, re.M | re.S)


@pytest.mark.parametrize(
    "code",
    [
        ONE_CALL,
        "import fastnorm; fastnorm.show_config()",
        "import fastnorm as f; f.get_num_threads()",
    ],
)
def test_a_source_folder_that_was_never_compiled_says_so(code, tmp_path):
    source = Path(fastnorm.__file__).parent
    shutil.copytree(source, tmp_path / "fastnorm", ignore=shutil.ignore_patterns("*.so"))
    with pytest.raises(ChildProcessError, match=r"is not compiled for Python .*pip install -e \."):
        CHECKOUT.run(code, cwd=tmp_path)
