/* An FMI 2 FMU with both interfaces, which refuses what the standard forbids.
   x' = v - k x and v' = -w^2 x. With gravity it is a ball that bounces at x = 0, and at time `kick` x gains 1.
   Its co-simulation takes one Euler step, and y = x + u. */
#include <stdlib.h>
#include "fmi2FunctionTypes.h"

enum { X, SPEED, SLOPE, PULL, K, W, GRAVITY, KICK, U, Y, GUESS, COUNT };
static double V[COUNT], now;
static int instances, stepping, just_set, gain;

static double get(fmi2ValueReference r) {
    if (r == SLOPE) return V[SPEED] - V[K] * V[X];
    if (r == PULL) return -V[W] * V[W] * V[X] - V[GRAVITY];
    return r == Y ? gain * V[X] + V[U] : V[r];
}
fmi2Component fmi2Instantiate(fmi2String n, fmi2Type t, fmi2String g, fmi2String r, const fmi2CallbackFunctions *f,
                              fmi2Boolean v, fmi2Boolean l) {
    if (ONCE && instances++) return NULL;
    for (int i = 0; i < COUNT; i++) V[i] = i == X;
    gain = 1, stepping = 0;
    return V;
}
fmi2Status fmi2SetupExperiment(fmi2Component c, fmi2Boolean d, double tolerance, double start) { return now = start, 0; }
fmi2Status fmi2ExitInitializationMode(fmi2Component c) { return just_set = 0; }
fmi2Status fmi2GetReal(fmi2Component c, const fmi2ValueReference r[], size_t n, double v[]) {
    while (n--) v[n] = get(r[n]);
    return just_set && stepping ? fmi2Error : fmi2OK;
}
fmi2Status fmi2SetReal(fmi2Component c, const fmi2ValueReference r[], size_t n, const double v[]) {
    while (n--) V[r[n]] = v[n];
    return just_set = 1, fmi2OK;
}
fmi2Status fmi2SetInteger(fmi2Component c, const fmi2ValueReference r[], size_t n, const int v[]) { return gain = *v, 0; }
fmi2Status fmi2DoStep(fmi2Component c, double time, double size, fmi2Boolean b) {
    V[X] += size * get(SLOPE);
    return stepping = 1, just_set = 0;
}
fmi2Status fmi2SetTime(fmi2Component c, double time) { return now = time, fmi2OK; }
fmi2Status fmi2NewDiscreteStates(fmi2Component c, fmi2EventInfo *e) {
    if (V[GRAVITY] && V[X] <= 0 && V[SPEED] < 0) V[X] = 1e-300, V[SPEED] *= -0.5;
    if (V[KICK] && now == V[KICK]) V[X] += 1, V[KICK] = 0;
    *e = (fmi2EventInfo){.nextEventTimeDefined = V[KICK] > 0, .nextEventTime = V[KICK]};
    return fmi2OK;
}
fmi2Status fmi2GetEventIndicators(fmi2Component c, double z[], size_t n) { return *z = V[GRAVITY] ? V[X] : 1, fmi2OK; }
fmi2Status fmi2GetContinuousStates(fmi2Component c, double x[], size_t n) { return x[0] = V[X], x[1] = V[SPEED], 0; }
fmi2Status fmi2SetContinuousStates(fmi2Component c, const double x[], size_t n) { return V[X] = x[0], V[SPEED] = x[1], 0; }
fmi2Status fmi2GetDerivatives(fmi2Component c, double d[], size_t n) {
    d[0] = get(SLOPE), d[1] = get(PULL);
    return V[K] < 0 && V[X] > 2 ? fmi2Error : fmi2OK;
}

/* FMPy loads every function of the standard. These have nothing to do here. */
#define IDLE(name) fmi2Status fmi2##name() { return fmi2OK; }
IDLE(FreeInstance) IDLE(EnterInitializationMode) IDLE(EnterEventMode) IDLE(EnterContinuousTimeMode) IDLE(Terminate)
IDLE(Reset) IDLE(GetTypesPlatform) IDLE(GetVersion) IDLE(SetDebugLogging) IDLE(GetInteger) IDLE(GetBoolean)
IDLE(GetString) IDLE(SetBoolean) IDLE(SetString) IDLE(GetFMUstate) IDLE(SetFMUstate) IDLE(FreeFMUstate)
IDLE(SerializedFMUstateSize) IDLE(SerializeFMUstate) IDLE(DeSerializeFMUstate) IDLE(GetDirectionalDerivative)
IDLE(CompletedIntegratorStep) IDLE(GetNominalsOfContinuousStates) IDLE(SetRealInputDerivatives)
IDLE(GetRealOutputDerivatives) IDLE(CancelStep) IDLE(GetStatus) IDLE(GetRealStatus) IDLE(GetIntegerStatus)
IDLE(GetBooleanStatus) IDLE(GetStringStatus)
