"""The same function in other steps: ones that are faster, plainer, or right at more points."""
