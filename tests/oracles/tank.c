/* An FMI 2 model-exchange FMU: d level/dt = inflow - rate * level, and reading = level + offset * inflow. */
#include <stdlib.h>
#include "fmi2FunctionTypes.h"

enum { LEVEL, SLOPE, INFLOW, RATE, OFFSET, READING, COUNT };
#define V ((double *)c)

static double get(fmi2Component c, fmi2ValueReference r) {
    if (r == SLOPE) return V[INFLOW] - V[RATE] * V[LEVEL];
    return r == READING ? V[LEVEL] + V[OFFSET] * V[INFLOW] : V[r];
}
fmi2Component fmi2Instantiate(fmi2String n, fmi2Type t, fmi2String g, fmi2String r, const fmi2CallbackFunctions *f,
                              fmi2Boolean v, fmi2Boolean l) { return calloc(COUNT, sizeof(double)); }
void fmi2FreeInstance(fmi2Component c) { free(c); }
fmi2Status fmi2GetReal(fmi2Component c, const fmi2ValueReference r[], size_t n, double v[]) {
    while (n--) v[n] = get(c, r[n]);
    return fmi2OK;
}
fmi2Status fmi2SetReal(fmi2Component c, const fmi2ValueReference r[], size_t n, const double v[]) {
    while (n--) V[r[n]] = v[n];
    return fmi2OK;
}
fmi2Status fmi2NewDiscreteStates(fmi2Component c, fmi2EventInfo *e) { *e = (fmi2EventInfo){0}; return fmi2OK; }
fmi2Status fmi2CompletedIntegratorStep(fmi2Component c, fmi2Boolean b, fmi2Boolean *event, fmi2Boolean *stop) {
    *event = 0;
    *stop = V[LEVEL] > 1000;
    return fmi2OK;
}
fmi2Status fmi2GetContinuousStates(fmi2Component c, double x[], size_t n) { *x = V[LEVEL]; return fmi2OK; }
fmi2Status fmi2SetContinuousStates(fmi2Component c, const double x[], size_t n) { V[LEVEL] = *x; return fmi2OK; }
fmi2Status fmi2GetDerivatives(fmi2Component c, double d[], size_t n) { *d = get(c, SLOPE); return fmi2OK; }
fmi2Status fmi2GetNominalsOfContinuousStates(fmi2Component c, double x[], size_t n) { *x = 1; return fmi2OK; }

/* FMPy loads every function of the standard. These have nothing to do here. */
#define IDLE(name) fmi2Status fmi2##name() { return fmi2OK; }
IDLE(GetEventIndicators) IDLE(SetupExperiment) IDLE(SetTime) IDLE(EnterInitializationMode) IDLE(ExitInitializationMode)
IDLE(EnterEventMode) IDLE(EnterContinuousTimeMode) IDLE(Terminate) IDLE(Reset) IDLE(GetTypesPlatform) IDLE(GetVersion)
IDLE(SetDebugLogging) IDLE(GetInteger) IDLE(GetBoolean) IDLE(GetString) IDLE(SetInteger) IDLE(SetBoolean)
IDLE(SetString) IDLE(GetFMUstate) IDLE(SetFMUstate) IDLE(FreeFMUstate) IDLE(SerializedFMUstateSize)
IDLE(SerializeFMUstate) IDLE(DeSerializeFMUstate) IDLE(GetDirectionalDerivative)
