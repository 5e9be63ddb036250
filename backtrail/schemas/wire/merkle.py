"""RFC 6962 Merkle trees: the root over a list of leaves, and the checks of both kinds of proof."""

from collections.abc import Sequence
from hashlib import sha256


def leaf_hash(data: bytes) -> bytes:
    return sha256(b"\x00" + data).digest()


def _node(left: bytes, right: bytes) -> bytes:
    return sha256(b"\x01" + left + right).digest()


def root(leaves: Sequence[bytes]) -> bytes:
    level = [leaf_hash(leaf) for leaf in leaves] or [sha256().digest()]
    while len(level) > 1:
        # Carrying an odd node upwards gives the same tree as the RFC's split at a power of two.
        level = [_node(*level[i : i + 2]) if i + 1 < len(level) else level[i] for i in range(0, len(level), 2)]
    return level[0]


def _split(size: int) -> int:
    return 1 << (size - 1).bit_length() - 1


def inclusion_proof(leaves: Sequence[bytes], index: int) -> list[bytes]:
    if len(leaves) <= 1:
        return []
    left, right = leaves[: _split(len(leaves))], leaves[_split(len(leaves)) :]
    if index < len(left):
        return [*inclusion_proof(left, index), root(right)]
    return [*inclusion_proof(right, index - len(left)), root(left)]


def consistency_proof(leaves: Sequence[bytes], old_size: int, whole: bool = True) -> list[bytes]:
    if old_size == len(leaves):
        return [] if whole else [root(leaves)]
    left, right = leaves[: _split(len(leaves))], leaves[_split(len(leaves)) :]
    if old_size <= len(left):
        return [*consistency_proof(left, old_size, whole), root(right)]
    return [*consistency_proof(right, old_size - len(left), False), root(left)]


def _climb(index: int, last: int, start: bytes, proof: Sequence[bytes]) -> tuple[bytes, bytes] | None:
    """Follow an audit path: the root of the leaves up to `index`, and the root of them all."""
    old = new = start
    for sibling in proof:
        if last == 0 or len(sibling) != 32:
            return None
        if index % 2 or index == last:
            old, new = _node(sibling, old), _node(sibling, new)
            while index and not index % 2:
                index, last = index >> 1, last >> 1
        else:
            new = _node(new, sibling)
        index, last = index >> 1, last >> 1
    return None if last else (old, new)


def is_included(leaf: bytes, index: int, size: int, proof: Sequence[bytes], tree_root: bytes) -> bool:
    """Whether the leaf hash `leaf` stands at `index` in the tree."""
    roots = _climb(index, size - 1, leaf, proof) if 0 <= index < size and len(leaf) == 32 else None
    return roots is not None and roots[1] == tree_root


def is_consistent(old_size: int, size: int, proof: Sequence[bytes], old_root: bytes, tree_root: bytes) -> bool:
    """Whether the tree of `size` leaves only appends to the tree of `old_size`."""
    if not 0 < old_size <= size:
        return False
    if old_size == size:
        return not proof and old_root == tree_root
    if not proof:
        return False
    path = [old_root, *proof] if old_size & (old_size - 1) == 0 else list(proof)
    index, last = old_size - 1, size - 1
    while index % 2:
        index, last = index >> 1, last >> 1
    return _climb(index, last, path[0], path[1:]) == (old_root, tree_root)
