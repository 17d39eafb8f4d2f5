"""The rules, in a folder for each family of operators. Importing a file adds its rules to a set."""

import importlib
import pkgutil

for _module in pkgutil.walk_packages(__path__, f"{__name__}."):
    importlib.import_module(_module.name)
