"""Models for the real umbridge server, on the listening socket that this process is handed."""

import functools
import socket
import sys

import numpy as np
import umbridge
from aiohttp import web


class Linear(umbridge.Model):
    """gain * M v, where v is all the input vectors joined. Its name says which derivatives it offers."""

    def get_input_sizes(self, config):
        float(config.get("gain", 1))  # a real model reads its config here too
        return config.get("inputs", [1, 2])

    def get_output_sizes(self, config):
        return config.get("outputs", [2])

    def matrix(self, config):
        shape = sum(self.get_output_sizes(config)), sum(self.get_input_sizes(config))
        return config.get("gain", 1) * np.arange(1.0, np.prod(shape) + 1).reshape(shape)

    def block(self, out, into, config):
        rows = np.split(self.matrix(config), np.cumsum(self.get_output_sizes(config)))[out]
        return np.split(rows, np.cumsum(self.get_input_sizes(config)), axis=1)[into]

    def __call__(self, vectors, config):
        if vectors[0][0] < 0:
            raise ValueError("negative")
        flat = self.matrix(config) @ np.concatenate(vectors)
        return [part.tolist() for part in np.split(flat, np.cumsum(self.get_output_sizes(config))[:-1])]

    def gradient(self, out, into, vectors, sens, config):
        return (sens @ self.block(out, into, config)).tolist()

    def apply_jacobian(self, out, into, vectors, vec, config):
        return (self.block(out, into, config) @ vec).tolist()

    def supports_evaluate(self):
        return True

    def supports_gradient(self):
        return self.name in ("backward", "both")

    def supports_apply_jacobian(self):
        return self.name in ("forward", "both")


class Decay(Linear):
    def get_input_sizes(self, config):
        return [1, 2]

    def get_output_sizes(self, config):
        return [len(config["times"])] * 2

    def __call__(self, vectors, config):
        return [[vectors[1][0] * t for t in config["times"]], [vectors[0][0] + t for t in config["times"]]]


if __name__ == "__main__":
    web.run_app = functools.partial(web.run_app, sock=socket.socket(fileno=int(sys.argv[1])))
    umbridge.serve_models([*map(Linear, ["plain", "forward", "backward", "both"]), Decay("decay")], port=None)
