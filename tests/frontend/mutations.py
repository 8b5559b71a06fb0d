"""Damages op files as a slip of the hand or of the mind would."""

import re
from random import Random

import yaml

from devtools import ROOT, SOURCE

_WORDS = """
    null true [] {} 0 -1 1.5 1e999 ... 99999999999999999999999 N N... T+1 x[0] () [N] [N,...] [N,N]
    Tensor Tensor? Tensor[] Tensor[]? SymInt SymInt? SymInt[] int[]? float float? bool bool? any
    bool float16 numeric complex64 uint8 lengths offsets ascending given(weights) len(values) grad
    sum(N) unsigned(N) float(N) wrap(N*N) position(i) fold(a,0,1) min(N,2.0) N//0 not and if else
""".split()


def seeds():
    """Each shipped op with those that it needs, and the examples, as plain data."""
    shipped = yaml.load(SOURCE.read_text(), yaml.BaseLoader)
    for pattern in shipped.pop("include"):
        for path in sorted(ROOT.glob(pattern)):
            shipped["ops"] |= yaml.load(path.read_text(), yaml.BaseLoader)["ops"]
    for name, entry in shipped["ops"].items():
        needed, pending = {name}, [entry]
        while pending:
            text = str([*map(pending.pop().get, ("extends", "steps", "backward"))])
            for other in set(re.findall(r"\w+", text)) & set(shipped["ops"]) - needed:
                needed.add(other)
                pending.append(shipped["ops"][other])
        yield shipped | {"ops": {k: v for k, v in shipped["ops"].items() if k in needed}}
    examples = (f"examples/{name}" for name in ("last_k", "drop_ids", "weighted_mean"))
    for name in (*examples, "tests/frontend/mean_by_formula"):
        data = yaml.safe_load((ROOT / f"{name}.yaml").read_text())
        yield yaml.load(yaml.safe_dump(data, sort_keys=False), yaml.BaseLoader)


def _merged(node):
    """A copy, with `<<` resolved."""
    if isinstance(node, dict):
        return {
            **(_merged(node["<<"]) if "<<" in node else {}),
            **{key: _merged(value) for key, value in node.items() if key != "<<"},
        }
    return [_merged(item) for item in node] if isinstance(node, list) else node


def _places(node):
    for key in list(node) if isinstance(node, dict) else range(len(node)):
        yield node, key
        if isinstance(node[key], dict | list) and key not in ("examples",):
            yield from _places(node[key])


def mutant(data, random: Random):
    """The file's text, with one or two changes to its structure or its words."""
    data = _merged(data)
    for _ in range(random.choice([1, 1, 1, 2])):
        places = [place for place in _places(data) if place[1] != "doc"]
        (parent, key), (other, other_key) = random.choice(places), random.choice(places)
        kin = random.choice([(p, k) for p, k in places if k == key])
        value, roll = parent[key], random.random()
        names = re.findall(r"[A-Za-z_]\w*", str(other[other_key])[:200]) or ["N"]
        if roll < 0.12:
            del parent[key]
        elif roll < 0.2:
            parent[key] = _merged(other[other_key])
        elif roll < 0.35:
            parent[key] = _merged(kin[0][kin[1]])
        elif roll < 0.5 and isinstance(value, dict) and isinstance(other, dict):
            value[other_key] = _merged(other[other_key])
        elif roll < 0.55 and isinstance(parent, list):
            parent.insert(key, _merged(value))
        elif roll < 0.6 and isinstance(parent, dict):
            parent[random.choice(names)] = parent.pop(key)
        elif (
            roll < 0.85
            and isinstance(value, str)
            and (words := list(re.finditer(r"\w+|\S", value)))
        ):
            word = random.choice(words)
            new = random.choice(random.choice([names, names, _WORDS]))
            parent[key] = value[: word.start()] + new + value[word.end() :]
        else:
            parent[key] = yaml.load(f"x: {random.choice(_WORDS[:12])}", yaml.BaseLoader)["x"]
            parent[key] = random.choice([parent[key], random.choice(_WORDS)])
    return yaml.dump(
        data, Dumper=getattr(yaml, "CSafeDumper", yaml.SafeDumper), sort_keys=False, width=10_000
    )


def garbled(text: bytes, random: Random):
    """The file with some bytes cut, doubled or replaced."""
    for _ in range(random.randint(1, 3)):
        at, size = random.randrange(len(text)), random.choice([0, 1, 1, 5, 200])
        junk = [
            b"",
            text[at : at + size] * 2,
            random.randbytes(2),
            *(bytes([c]) for c in b"\t\n\"'{}[]:,&*!|>%#?-\0"),
        ]
        text = text[:at] + random.choice(junk) + text[at + size :] or b" "
    return text
