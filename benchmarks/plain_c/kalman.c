/* The loss of `kalman` in programs/recurrences.py. The compiler is given SIZE, OBSERVED and STEPS. */

#include <math.h>

#define EACH(i, count) for (int i = 0; i < (count); i++)

/* The columns of the system: its matrix, then the first rows of the covariance, then the surprise. */
enum { GAIN = OBSERVED, SURPRISE = OBSERVED + SIZE, COLUMNS };

/* Solves for all right-hand sides in place, and gives the determinant. A positive definite matrix needs no pivoting. */
static inline float solve(float system[OBSERVED][COLUMNS]) {
    float determinant = 1;
    EACH(k, OBSERVED) {
        float pivot = system[k][k];
        determinant *= pivot;
        EACH(j, COLUMNS) system[k][j] /= pivot;
        EACH(i, OBSERVED) if (i != k) {
            float factor = system[i][k];
            EACH(j, COLUMNS) system[i][j] -= factor * system[k][j];
        }
    }
    return determinant;
}

float loss(const float moves[SIZE][SIZE], const float *noise, const float readings[STEPS][OBSERVED]) {
    float mean[SIZE] = {0}, spread[SIZE][SIZE] = {0}, variance = expf(*noise), cost = 0;
    EACH(i, SIZE) spread[i][i] = 1;

    EACH(t, STEPS) {
        float guess[SIZE] = {0}, moved[SIZE][SIZE] = {0}, doubt[SIZE][SIZE] = {0};
        EACH(i, SIZE) EACH(k, SIZE) guess[i] += moves[i][k] * mean[k];
        EACH(i, SIZE) EACH(k, SIZE) EACH(j, SIZE) moved[i][j] += moves[i][k] * spread[k][j];
        EACH(i, SIZE) EACH(k, SIZE) EACH(j, SIZE) doubt[i][j] += moved[i][k] * moves[j][k];
        EACH(i, SIZE) doubt[i][i] += variance;

        float system[OBSERVED][COLUMNS], surprise[OBSERVED];
        EACH(i, OBSERVED) {
            EACH(j, OBSERVED) system[i][j] = doubt[i][j] + (i == j ? 0.5f : 0);
            EACH(j, SIZE) system[i][GAIN + j] = doubt[i][j];
            system[i][SURPRISE] = surprise[i] = readings[t][i] - guess[i];
        }
        cost += logf(solve(system));
        EACH(k, OBSERVED) cost += surprise[k] * system[k][SURPRISE];

        EACH(i, SIZE) {
            mean[i] = guess[i];
            EACH(j, SIZE) spread[i][j] = doubt[i][j];
            EACH(k, OBSERVED) {
                mean[i] += system[k][GAIN + i] * surprise[k];
                EACH(j, SIZE) spread[i][j] -= system[k][GAIN + i] * doubt[k][j];
            }
        }
    }
    return cost / STEPS;
}
