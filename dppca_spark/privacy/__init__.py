"""Budget, calibration, noise, the private steps and their order."""
