"""What the names of columns say."""

from __future__ import annotations

import re

MASKS = ("train_mask", "val_mask", "test_mask")
EDGE_ROLES = ("source", "target", "weight", "relation", "time")
NODE_ROLES = ("id", "label", "split", *MASKS, "time")
ROLES = tuple(dict.fromkeys(EDGE_ROLES + NODE_ROLES))
INDEX = "Unnamed: 0"  # What pandas calls a first column that has no name.

# These names give a column its role wherever it stands.
_USUAL = {
    "source": "source src from sourceid srcid fromid sourcenode fromnode fromnodeid startid",
    "target": "target dst to targetid dstid toid targetnode tonode tonodeid endid dest destination",
    "weight": "weight weights edgeweight",
    "id": "id node nodeid vertex vertexid",
    "label": "label labels class y",
    "split": "split",
    "train_mask": "train trainmask",
    "val_mask": "val valmask valid validmask",
    "test_mask": "test testmask",
}
_ROLE_OF = {name: role for role, names in _USUAL.items() for name in names.split()}
# These words, as in `from_account`, only settle the order of two ends.
_SIDES = {
    "source": "source src from start origin orig sender",
    "target": "target tgt dst dest destination to end receiver recipient",
}
_SIDE_OF = {word: side for side, words in _SIDES.items() for word in words.split()}
_PAIRS = "u,v i,j a,b x,y row,col head,tail h,t subject,object s,o user,item"
_NODES = "node vertex id user person gene protein entity account author paper"
_ITEMS = "item product movie book song track business article"
_RELATIONS = "relation rel relationship predicate edgetype reltype relationtype relationid"
_TIMES = "time timestamp ts date datetime unixtime"
_COUNTERS = "id index idx row rowid rownumber no nr number key edge edgeid eid edgeindex linkid"
_MEASURES = (
    "rating score value amount count label type sign distance length cost year month day step"
)


def plain(name: str) -> str:
    """Without case and punctuation."""
    return re.sub(r"[\W_]", "", name.lower()) or name


def words(name: str) -> list[str]:
    """`userId`, `user_id` and `User ID` have the same words."""
    return re.findall(r"[^\W\d_]+|\d+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).lower())


def usual_role(name: str) -> str | None:
    return _ROLE_OF.get(plain(name))


def side_of(name: str) -> str | None:
    """`source` or `target`, if a word of the name says so."""
    sides = {_SIDE_OF[word] for word in words(name) if word in _SIDE_OF}
    return sides.pop() if len(sides) == 1 else None


def stem(name: str) -> str:
    """What the name is about: `user` for `userId`, `from_user` and `user_2`."""
    return "".join(x for x in words(name) if x not in (*_SIDE_OF, "id", "a", "b") and x.isalpha())


def are_numbered(first: str, second: str) -> bool:
    """Whether the names are like `gene1` and `gene2`, or `nodeA` and `nodeB`."""
    one, other = words(first), words(second)
    changes = [pair for pair in zip(one, other, strict=False) if pair[0] != pair[1]]
    return len(one) == len(other) > 1 and changes in ([("0", "1")], [("1", "2")], [("a", "b")])


def are_ends(first: str, second: str) -> bool:
    """Whether the names say that these two columns belong together as the ends of edges."""
    if {side_of(first), side_of(second)} == set(_SIDES):
        return True
    if {*words(first)[:1], *words(second)[:1]} in [set(x.split(",")) for x in _PAIRS.split()]:
        return all(words(name)[1:] in ([], ["id"]) for name in (first, second))
    return are_numbered(first, second)


def is_about_nodes(name: str) -> bool:
    return stem(name) in _NODES.split()


def may_name_nodes(name: str) -> bool:
    return side_of(name) is not None or is_about_nodes(name) or stem(name) in ("", "u", "v")


def names_id(name: str) -> bool:
    return words(name)[-1:] == ["id"]


def names_item(name: str) -> bool:
    return stem(name) in _ITEMS.split()


def names_relation(name: str) -> bool:
    return plain(name) in _RELATIONS.split()


def names_time(name: str) -> bool:
    return not set(_TIMES.split()).isdisjoint(words(name)) or words(name)[1:][-1:] == ["at"]


def names_no_node(name: str) -> bool:
    """Whether a column of this name is more likely to describe an edge than to be its end."""
    return plain(name) in _COUNTERS.split() or stem(name) in _MEASURES.split() or names_time(name)
