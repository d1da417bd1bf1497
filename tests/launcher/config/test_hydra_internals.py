"""The private parts of Hydra and OmegaConf that we use still do what its public `compose` does."""

import yaml
from hydra import compose, initialize_config_dir
from hydra.types import RunMode
from hydra.version import setbase

from launcher.config import hydra_internals
from launcher.config.overrides import parse


def test_our_loader_and_overrides_give_what_hydra_composes(tmp_path):
    (tmp_path / "group").mkdir()
    (tmp_path / "config.yaml").write_text("defaults: [_self_, {group: one}]\nrate: 1e-3\nsize: 1\n")
    (tmp_path / "group/one.yaml").write_text("# @package elsewhere\nname: one\n")
    with initialize_config_dir(str(tmp_path), version_base="1.3"):
        theirs = compose("config", ["size=2"])

    class Loader(yaml.SafeLoader):
        yaml_implicit_resolvers = hydra_internals.omegaconf_yaml_resolvers()

    def read(file, name):
        return {"group/one": "elsewhere"}.get(name), yaml.load(file.read_text(), Loader)

    setbase("1.3")
    ours = hydra_internals.config_loader([tmp_path], read).load_configuration("config", [], RunMode.RUN)
    hydra_internals.apply_override(parse("size=2"), ours)
    assert (
        {key: ours[key] for key in theirs}
        == theirs
        == {"rate": 1e-3, "size": 2, "elsewhere": {"name": "one"}}
    )


def test_hydra_does_not_copy_the_readers_object(tmp_path):
    class Files:
        def read(self, file, name):
            return None, {"size": 1}

        def __deepcopy__(self, memo):
            raise AssertionError("a Composer holds every config so far, so planning would be quadratic")

    (tmp_path / "config.yaml").touch()
    setbase("1.3")
    loader = hydra_internals.config_loader([tmp_path], Files().read)
    assert loader.load_configuration("config", [], RunMode.RUN).size == 1
