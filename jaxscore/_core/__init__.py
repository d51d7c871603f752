"""What every other folder builds on: types, settings, parameters, precision, warnings, files."""
