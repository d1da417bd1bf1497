"""This package composes configs from overrides and YAML files. Only it and `planning` use Hydra."""
