"""Stands in for your solver, in any language: reads an input file and writes case.out."""

import math
import sys
from pathlib import Path

GAS_CONSTANT = 8.314e-3  # kJ/(mol K)

case = {name: float(value) for name, value in map(str.split, Path(sys.argv[1]).read_text().splitlines())}
warming = math.exp(case["activation_energy"] / GAS_CONSTANT * (1 / 298.15 - 1 / (case["temperature"] + 273.15)))
rate = case["top_rate"] * warming * case["substrate"] / (case["half_saturation"] + case["substrate"])
Path("case.out").write_text(f"rate = {rate}\n")
