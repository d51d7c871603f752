"""How often each check of `fit` speaks up: on faulty fits, as it should, and on sound ones.

    python benchmarks/checks.py [CHECK ...] [--fits 20]

Prints a Markdown table. Every case is fitted to `--fits` simulated data sets. A faulty case counts
if its own check speaks. Every sound case is run against every check, so each rate of false alarms
is out of all the sound fits, and the cases that drew one are listed below the table.
"""

import argparse
import collections
import re
import warnings

import check_cases
import numpy as np

import jaxscore as js


def heard(case, seed):
    """All that one fit told the user."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        try:
            case(np.random.default_rng(seed))
            errors = []
        except (ValueError, TypeError, js.FitError) as error:
            errors = [error]
    return [
        *map(str, errors),
        *(str(w.message) for w in caught if issubclass(w.category, UserWarning)),
    ]


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("checks", nargs="*", help=", ".join(check_cases.CHECKS))
    parser.add_argument("--fits", type=int, default=20)
    options = parser.parse_args()
    if unknown := set(options.checks) - {*check_cases.CHECKS, "sound"}:
        parser.error(f"unknown checks {sorted(unknown)}")
    seeds, alarms = range(options.fits), collections.defaultdict(collections.Counter)

    sound = check_cases.SOUND if not options.checks or "sound" in options.checks else {}
    for name, case in sound.items():
        for message in (message for seed in seeds for message in heard(case, seed)):
            speakers = [
                c for c, (words, _) in check_cases.CHECKS.items() if re.search(words, message)
            ]
            alarms[speakers[0] if speakers else message[:80]][name] += 1

    total = len(sound) * options.fits
    print(f"| Check | Faulty case | Found, of {options.fits} | False alarms, of {total} |")
    print("| --- | --- | --- | --- |")
    for check, (words, cases) in check_cases.CHECKS.items():
        if not options.checks or check in options.checks:
            said = [[" ".join(heard(case, seed)) for seed in seeds] for case in cases.values()]
            found = "; ".join(str(sum(bool(re.search(words, s)) for s in each)) for each in said)
            false = alarms[check].total() if check in alarms else 0
            print(f"| {check} | {'; '.join(cases)} | {found} | {false} |", flush=True)
    for check, counts in alarms.items():
        print(f"False alarms of {check}: {dict(counts)}")


if __name__ == "__main__":
    main()
