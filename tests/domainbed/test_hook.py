import pytest

from dgproto_algo import ProtoCollab
from tests.support import fresh_domainbed, python


def test_start_up_imports_nothing_but_the_hook(tmp_path):
    listing = "import sys; print(*sorted(sys.modules))"
    modules = set(python("-c", listing, cwd=tmp_path).stdout.split())
    ours = {name for name in modules if name.startswith("dgproto_algo")}
    assert ours == {"dgproto_algo", "dgproto_algo.domainbed", "dgproto_algo.domainbed.hook"}
    assert not {"numpy", "torch", "domainbed"} & modules


def test_the_hook_can_be_switched_off(tmp_path):
    result = python("-c", "import domainbed", cwd=tmp_path, env={"DGPROTO_NO_HOOK": 1}, check=False)
    assert "No module named 'domainbed'" in result.stderr


def test_a_folder_of_data_is_no_checkout_but_another_package_is_respected(tmp_path):
    probe = "import domainbed; print('standin' in domainbed.__file__)"
    (tmp_path / "domainbed" / "data").mkdir(parents=True)
    assert python("-c", probe, cwd=tmp_path).stdout == "True\n"
    (tmp_path / "domainbed" / "__init__.py").touch()
    assert python("-c", probe, cwd=tmp_path).stdout == "False\n"


def test_a_fork_without_an_init_file_is_not_hidden_by_the_stand_in(tmp_path):
    (tmp_path / "domainbed").mkdir()
    (tmp_path / "domainbed" / "hparams_registry.py").write_text("print('of the fork')")
    assert python("-c", "import domainbed.hparams_registry", cwd=tmp_path).stdout == "of the fork\n"


def test_help_needs_no_torch(tmp_path):
    result = python("-X", "importtime", "-m", "domainbed.scripts.train", "--help", cwd=tmp_path)
    assert "--test_envs" in result.stdout and " torch\n" not in result.stderr


def test_the_stand_in_has_domainbeds_lookups():
    with fresh_domainbed():
        from domainbed import algorithms, datasets, hparams_registry

        hparams = hparams_registry.default_hparams("ProtoCollab", "Debug28")
        dataset = vars(datasets)["Debug28"](None, [0], hparams)
        assert (
            algorithms.get_algorithm_class("ProtoCollab") is algorithms.ProtoCollab is ProtoCollab
        )
        assert issubclass(ProtoCollab, algorithms.Algorithm)
        assert len(dataset) == datasets.num_environments("Debug28") == 3
        assert len(list(dataset[2])) == 16 and dataset[2][0][0].shape == dataset.input_shape
        with pytest.raises(ValueError, match="NoisyDataset"):
            datasets.Debug28(None, [0], {"noise_rate": 0.4})
