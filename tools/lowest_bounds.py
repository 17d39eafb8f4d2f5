"""Print pip constraints that pin each dependency in setup.cfg to its lower bound."""

import configparser
import re
from pathlib import Path

setup = configparser.ConfigParser()
setup.read(Path(__file__).parent.parent / "setup.cfg")
for requirement in setup["options"]["install_requires"].split():
    if not (bound := re.match(r"([\w-]+)>=([\w.]+)", requirement)):
        raise SystemExit(f"{requirement} has no lower bound")
    print(f"{bound[1]}=={bound[2]}")
