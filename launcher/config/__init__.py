"""From overrides and YAML files to composed configs. Hydra stops here."""
