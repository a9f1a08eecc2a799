"""Records the counts anew, after a change that is meant to alter them.

python -m tests.card [RECIPE ...]    by default for all recipes
"""

import json
import sys

from tests.card.process import card_process
from tests.card.recipes import CASES, RECORD, count

counts = json.loads(RECORD.read_text())
with card_process() as call:
    counts |= {case: call(count, case) for case in CASES if case.startswith((*sys.argv[1:],) or "")}
lines = [f" {json.dumps(case)}: {json.dumps(counts[case])}" for case in CASES if case in counts]
RECORD.write_text("{\n" + ",\n".join(lines) + "\n}\n")
