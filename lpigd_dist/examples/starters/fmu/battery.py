"""The source of Battery.fmu, which stands in for your own FMU. Rebuild it with: pythonfmu build -f battery.py"""

import math

from pythonfmu import Fmi2Causality, Fmi2Slave, Fmi2Variability, Real


class Battery(Fmi2Slave):
    """A cell with a resistor and one RC pair."""

    def __init__(self, **settings: object) -> None:
        super().__init__(**settings)
        self.temperature, self.capacity, self.relaxation_time = 25.0, 3.0, 100.0
        self.resistance = self.polarisation = 0.03
        self.charge, self.lag, self.current = 1.0, 0.0, 0.0
        for name in ("temperature", "capacity", "resistance", "polarisation", "relaxation_time"):
            self.register_variable(Real(name, causality=Fmi2Causality.parameter, variability=Fmi2Variability.fixed))
        current = Real("terminal.i", causality=Fmi2Causality.input, getter=lambda: self.current, setter=self.draw)
        self.register_variable(current, nested=False)
        self.register_variable(Real("terminal.v", causality=Fmi2Causality.output, getter=self.voltage), nested=False)

    def draw(self, current: float) -> None:
        self.current = current

    def voltage(self) -> float:
        ohmic = self.resistance * math.exp(0.02 * (25 - self.temperature))
        return 3.2 + 0.6 * self.charge + 0.4 * self.charge**2 - ohmic * self.current - self.lag

    def do_step(self, current_time: float, step_size: float) -> bool:
        self.charge -= self.current * step_size / (3600 * self.capacity)
        self.lag += (self.polarisation * self.current - self.lag) * -math.expm1(-step_size / self.relaxation_time)
        return True
