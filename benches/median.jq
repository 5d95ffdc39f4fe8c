# The median that all benchmarks report, for `jq -L benches 'include "median"; ...'`.
def median: sort | (.[(length - 1) / 2 | floor] + .[length / 2 | floor]) / 2;
def median(f): map(f) | median;
