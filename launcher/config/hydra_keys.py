"""This module decides what becomes of Hydra's own settings, the keys under `hydra`.

Hydra composes them as usual. The few that mean something here stay in the config, those about logging and
job folders are ignored, and those that would change how the sweep runs are refused.
"""

from dataclasses import field
from typing import Any

from hydra.core.config_store import ConfigStore
from omegaconf import DictConfig, OmegaConf, open_dict
from omegaconf.errors import ConfigKeyError, OmegaConfBaseException

from launcher.config import errors, schema, spelling, submitit_keys
from workloads.config import Section
from workloads.spec import BadInput, Config

_KEPT = ("hydra.sweep.dir", "hydra.run.dir", "hydra.job.name", "hydra.mode")
_IGNORED = (
    *("sweep.subdir", "output_subdir", "job.chdir", "job.config", "job.env_copy"),
    *("job_logging", "hydra_logging", "verbose", "help"),
)
_ALTERNATIVES = {
    "hydra.launcher": "use hydra/launcher=submitit_slurm or submitit_local",
    "hydra.searchpath": "use --config-dir DIR",
    "hydra.sweeper.params": "use -m KEY=A,B, or put it in a YAML file",
    "hydra.sweeper": "sweep a grid with -m, or search with shardsweep tune",
    "hydra.callbacks": "read the finished table with shardsweep.load",
}


class _Job(Section):
    name: str = "shardsweep"


class _Folder(Section):
    dir: str = ""


class HydraKeys(Section):
    """This class declares the keys that stay under `hydra` in a composed config."""

    launcher: Any = None  # the keys of the submitit launcher, if it was chosen
    mode: str | None = None
    job: _Job = field(default_factory=_Job)
    run: _Folder = field(default_factory=_Folder)
    sweep: _Folder = field(default_factory=_Folder)


def register_launchers() -> None:
    """Make the submitit launchers choices of `hydra/launcher`, in place of the plugin's if it is installed.

    Ours have no defaults, so that only the keys that the user set are translated.
    """
    for name, class_path in submitit_keys.CLASS_PATHS.items():
        node = {"_target_": class_path}
        ConfigStore.instance().store(group="hydra/launcher", name=f"submitit_{name}", node=node)


def is_kept(key: str) -> bool:
    """Return whether an override may set this key of Hydra's."""
    is_launcher_key = key.startswith(submitit_keys.PREFIX) and not key.endswith("._target_")
    return is_launcher_key or key in _KEPT


def is_ignored(key: str) -> bool:
    """Return whether this key of Hydra's is only about its logging or its job folders."""
    return f"{key}.".startswith(tuple(f"hydra.{name}." for name in _IGNORED))


def refusal(key: str) -> str:
    """Return the message for a Hydra setting that shardsweep cannot honour."""
    alternatives = (fix for start, fix in _ALTERNATIVES.items() if key.startswith(start))
    fix = next(alternatives, "leave it out")
    return f"{key} is not supported, because shardsweep plans and launches the sweep itself; {fix}"


def launcher_of(config: DictConfig) -> str | None:
    """Return our name for the launcher that `hydra/launcher` chose, or None for Hydra's basic one."""
    class_path = config.hydra.launcher.get("_target_", "")
    for name, known in submitit_keys.CLASS_PATHS.items():
        if class_path == known:
            return name
    if not class_path:
        raise BadInput(
            "the file of hydra/launcher names no launcher; remove its `# @package _global_` line, "
            "and start it with `defaults: [submitit_slurm]`"
        )
    if not class_path.endswith(".BasicLauncher"):
        raise BadInput(refusal(f"hydra.launcher._target_={class_path}"))
    return None


def keep_supported_keys(config: DictConfig) -> list[str]:
    """Replace a composed config's `hydra` section with `HydraKeys`, and return its `sweeper.params`."""
    given: Any = OmegaConf.to_container(config.hydra)
    if not given["sweeper"].get("_target_", "").endswith(".BasicSweeper"):
        raise BadInput(refusal("hydra.sweeper"))
    if given["callbacks"]:
        raise BadInput(refusal("hydra.callbacks"))

    kept = OmegaConf.structured(schema.structured(HydraKeys))
    kept.mode = given["mode"] and given["mode"].name
    kept.run.dir, kept.sweep.dir = given["run"]["dir"], given["sweep"]["dir"]
    kept.job.name = given["job"]["name"]
    if launcher_of(config) == config.launcher.name:
        kept.launcher = _typed_submitit_keys(given["launcher"])
    with open_dict(config):
        del config["hydra"]
        config.hydra = kept
    _move_variables_to_env(given["job"], config)
    return [f"{key}={values}" for key, values in (given["sweeper"]["params"] or {}).items()]


def _typed_submitit_keys(given: Config) -> Any:
    # An override cannot add to a null mapping.
    keys = given | {"additional_parameters": given.get("additional_parameters") or {}}
    try:
        return OmegaConf.merge(OmegaConf.structured(submitit_keys.SCHEMA), keys)
    except ConfigKeyError as error:
        hint = errors.suggestion(str(error.key), list(submitit_keys.RULES), submitit_keys.PREFIX)
        raise BadInput(f"{submitit_keys.PREFIX}{error.key} is not a key; {hint}") from None
    except OmegaConfBaseException as error:
        hint = "; give a GPU's type as gres=gpu:a100:4" if str(error.key).startswith("gpus_") else ""
        raise BadInput(f"{submitit_keys.PREFIX}{error.full_key}: {errors.cause_of(error)}{hint}") from None


def _move_variables_to_env(job: Config, config: DictConfig) -> None:
    # Hydra adds the variables of `env_copy` to `env_set`. Ranks inherit those anyway.
    variables = {name: value for name, value in job["env_set"].items() if name not in job["env_copy"]}
    if variables and config.env is None:
        config.env = {}
    for name, value in variables.items():
        if name in config.env.keys():  # noqa: SIM118 (`in` would resolve the value)
            raise BadInput(f"{name} is in both env and hydra.job.env_set; keep one")
        with open_dict(config.env):
            config.env[name] = spelling.as_text(value)
