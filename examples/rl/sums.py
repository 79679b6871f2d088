"""Prints sums with their answers, each once: python examples/rl/sums.py > sums.jsonl"""

import json
import random

pairs = [(first, second) for first in range(10, 50) for second in range(10, 50)]
random.Random(0).shuffle(pairs)
for first, second in pairs:
    print(json.dumps({"prompt": f"What is {first} + {second}?", "answer": first + second}))
