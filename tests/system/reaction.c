/* y = a exp(-b x), from the arguments x, a and b. At x = -1 it starts a copy of itself, and both hang.
   At x = -2 it crashes. */
#include <math.h>
#include <process.h>
#include <stdio.h>
#include <stdlib.h>
#include <windows.h>

int main(int count, char **words) {
    if (count < 4) Sleep(INFINITE);
    double x = atof(words[1]);
    if (x == -1) {
        _spawnl(_P_NOWAIT, words[0], "copy", NULL);
        Sleep(INFINITE);
    }
    if (x == -2) *(volatile int *)0 = 0;
    printf("%.17g\n", atof(words[2]) * exp(-atof(words[3]) * x));
    return 0;
}
