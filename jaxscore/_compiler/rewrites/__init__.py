"""The same function in other equations: ones that are faster, plainer, or right at more points."""
