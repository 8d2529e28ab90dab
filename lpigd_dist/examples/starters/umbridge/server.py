"""Stands in for your UM-Bridge server. Run it as: python server.py [PORT]"""

import functools
import math
import sys

import umbridge
from aiohttp import web

GAS_CONSTANT = 8.314e-3  # kJ/(mol K)


class Enzyme(umbridge.Model):
    def get_input_sizes(self, config: dict) -> list[int]:
        return [2, 3]

    def get_output_sizes(self, config: dict) -> list[int]:
        return [1]

    def supports_evaluate(self) -> bool:
        return True

    def __call__(self, vectors: list[list[float]], config: dict) -> list[list[float]]:
        (substrate, temperature), (top_rate, half_saturation, activation_energy) = vectors
        coldness = 1 / (temperature + 273.15) - 1 / (config["reference_temperature"] + 273.15)
        warming = math.exp(-activation_energy / GAS_CONSTANT * coldness)
        return [[top_rate * warming * substrate / (half_saturation + substrate)]]


if __name__ == "__main__":
    # umbridge has no setting for the address, and would listen on every interface with no password.
    web.run_app = functools.partial(web.run_app, host="127.0.0.1")
    umbridge.serve_models([Enzyme("forward")], port=int(sys.argv[1]) if sys.argv[1:] else 4242)
