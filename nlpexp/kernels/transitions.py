"""Arc-standard parsing with a swap (Nivre 2009): states, moves, features and the oracle.

Each move appends one row to a state table. A row is both a state and the item on top of its stack,
which points to the item below. States thus share their history, and a move takes constant time,
also in beam search. Words are numbered from 1 in each sentence, and 0 is the root.
"""

from typing import Any

import numpy as np

from nlpexp.kernels.compiling import inlined, kernel, light_kernel

# Fields of the top item. For each side: the rows of its last two arcs, and its arc count.
WORD, BELOW, LEFT, LEFT_2, LEFT_COUNT, RIGHT, RIGHT_2, RIGHT_COUNT = range(8)
SATISFIED_COUNT = 8  # how many of its constrained dependents are attached
# Fields of the state. The buffer is a linked list from LAST_SWAP, then the words from NEXT_WORD.
SENTENCE, NEXT_WORD, LAST_SWAP, SWAP_COUNT = range(9, 13)
PREVIOUS, MOVE, POPPED = range(13, 16)  # the back pointer, the move, and the item popped
FIELD_COUNT = 16
NULL_ROW = 0  # a sentinel of zeros with a word of -1, so that pointers need no null check

SHIFT, SWAP, FIRST_ARC = range(3)  # then each label has a left arc and a right arc
MAX_SWAPS_PER_WORD = 3  # keeps the time of a search linear for any weights
VIOLATION_PENALTY = 1e4  # for each constraint that an arc violates
FIXED_HEAD, FIXED_LABEL, FIXED_DEPENDENTS = range(3)  # the columns of the constraints

# A state's features, each -1 if absent. s0 is the stack's top, b0 the buffer's
# first word, left the latest child on that side, and left2 the one before.
_CHILDREN = [
    *("s0.left", "s0.right", "s1.left", "s1.right"),
    *("s0.left2", "s0.right2", "s1.left2", "s1.right2"),
    *("s0.left.left", "s0.right.right", "s1.left.left", "s1.right.right"),
]
_ITEMS = [
    *("s0", "s1", "b0", "b1", "s2", "b2", *_CHILDREN, "s3", "b3", "b4", "b5"),
    *("s0.before", "s0.after", "s1.before", "s1.after"),
]
_CHILD, _S3, _B3, _NEAR = map(_ITEMS.index, ("s0.left", "s3", "b3", "s0.before"))
_COUNTS = ["s1-s0", "s0-b0", "b0-end", "s0.lefts", "s0.rights", "s1.lefts", "s1.rights"]
WORD_SLOTS, TAG_SLOTS, LABEL_SLOTS, COUNT_SLOTS = 10, len(_ITEMS), len(_CHILDREN), len(_COUNTS)
FEATURE_NAMES = [
    *(f"{item}.word" for item in _ITEMS[:WORD_SLOTS]),
    *(f"{item}.tag" for item in _ITEMS),
    *(f"{child}.label" for child in _CHILDREN),
    *_COUNTS,
]
FEATURE_COUNT = len(FEATURE_NAMES)
COUNTS = 16  # values of a count
ROOT_TAG = 0


@inlined
def _initialize_state(table: Any, row: int, sentence: int) -> None:
    for field in range(FIELD_COUNT):
        table[row, field] = 0
    table[row, SENTENCE], table[row, NEXT_WORD] = sentence, 1


@inlined
def _is_right_arc(move: int) -> bool:
    return move >= FIRST_ARC and move % 2 == 1


@inlined
def _get_label(move: int) -> int:
    """Return the label of an arc move, or -1 for a shift or a swap."""
    return (move - FIRST_ARC) // 2


@inlined
def _apply_move(table: Any, state: int, move: int, new: int) -> None:
    below, swap = table[state, BELOW], table[state, LAST_SWAP]
    item = table[swap, POPPED] if move == SHIFT else below if _is_right_arc(move) else state
    for field in range(FIELD_COUNT):
        table[new, field] = table[item if field < SENTENCE else state, field]
    table[new, PREVIOUS], table[new, MOVE] = state, move
    if move == SHIFT:
        table[new, BELOW], table[new, LAST_SWAP] = state, table[table[swap, PREVIOUS], LAST_SWAP]
        if swap == NULL_ROW:
            table[new, WORD] = table[state, NEXT_WORD]
            table[new, NEXT_WORD] += 1
        return
    table[new, BELOW] = table[below, BELOW]
    table[new, POPPED] = state if _is_right_arc(move) else below
    if move == SWAP:
        table[new, LAST_SWAP] = new
        table[new, SWAP_COUNT] += 1
    else:
        side = RIGHT if _is_right_arc(move) else LEFT
        table[new, side + 1] = table[new, side]
        table[new, side] = new
        table[new, side + 2] += 1


@inlined
def _get_popped_word(table: Any, row: int) -> Any:
    return table[table[row, POPPED], WORD]


@inlined
def _get_buffer_word(table: Any, state: int, position: int, length: int) -> Any:
    swap = table[state, LAST_SWAP]
    while swap != NULL_ROW and position:
        swap, position = table[table[swap, PREVIOUS], LAST_SWAP], position - 1
    word = _get_popped_word(table, swap) if swap != NULL_ROW else table[state, NEXT_WORD] + position
    return word if word <= length else -1


@inlined
def _is_allowed(table: Any, state: int, move: int, length: int, label_mask: Any) -> Any:
    """Row 0 of `label_mask` marks the labels of arcs from the root, and row 1 all others."""
    s0, s1 = table[state, WORD], table[table[state, BELOW], WORD]
    has_buffer = table[state, LAST_SWAP] != NULL_ROW or table[state, NEXT_WORD] <= length
    if move == SHIFT:
        return has_buffer
    if move == SWAP:
        return 0 < s1 < s0 and table[state, SWAP_COUNT] < MAX_SWAPS_PER_WORD * length
    if s1 == 0:  # only the last remaining word attaches to the root, which makes it unique
        return _is_right_arc(move) and not has_buffer and label_mask[0, _get_label(move)]
    return s1 > 0 and label_mask[1, _get_label(move)]


@inlined
def _bucketize_distance(distance: int) -> int:
    """Return 0 for a negative distance (after a swap), 1 to 8 as is, then wider bins up to 15."""
    if distance <= 8:
        return max(distance, 0)
    return min(COUNTS - 1, 9 + (distance - 9) // 3)


@light_kernel(lambda table, states, *_: 4 * FEATURE_COUNT * len(states))
def extract_features(
    table: Any, states: Any, offsets: Any, words: Any, tags: Any, features: Any
) -> None:
    """Fill `features` [states, FEATURE_COUNT], from each token's index in `words` and `tags`."""
    for index in range(len(states)):
        s0, out = states[index], features[index]
        s1 = table[s0, BELOW]
        s2 = table[s1, BELOW]
        base = offsets[table[s0, SENTENCE]] - 1
        length = offsets[table[s0, SENTENCE] + 1] - 1 - base
        l0, r0, l1, r1 = table[s0, LEFT], table[s0, RIGHT], table[s1, LEFT], table[s1, RIGHT]
        arcs = (
            l0, r0, l1, r1,
            table[s0, LEFT_2], table[s0, RIGHT_2], table[s1, LEFT_2], table[s1, RIGHT_2],
            table[table[l0, POPPED], LEFT], table[table[r0, POPPED], RIGHT],
            table[table[l1, POPPED], LEFT], table[table[r1, POPPED], RIGHT],
        )  # fmt: skip
        # The tag slots first hold word numbers, which the loop below converts.
        at, w0, w1 = WORD_SLOTS, table[s0, WORD], table[s1, WORD]
        b0 = _get_buffer_word(table, s0, 0, length)
        out[at], out[at + 1], out[at + 2] = w0, w1, b0
        out[at + 3], out[at + 4] = _get_buffer_word(table, s0, 1, length), table[s2, WORD]
        out[at + 5] = _get_buffer_word(table, s0, 2, length)
        for slot in range(LABEL_SLOTS):
            out[at + _CHILD + slot] = _get_popped_word(table, arcs[slot])
            out[at + TAG_SLOTS + slot] = _get_label(table[arcs[slot], MOVE])
        out[at + _S3] = table[table[s2, BELOW], WORD]
        for position in range(3, 6):
            out[at + _B3 + position - 3] = _get_buffer_word(table, s0, position, length)
        out[at + _NEAR], out[at + _NEAR + 1] = w0 - 1, w0 + 1 if 0 < w0 < length else -1
        out[at + _NEAR + 2], out[at + _NEAR + 3] = w1 - 1, w1 + 1 if 0 < w1 < length else -1
        for slot in range(TAG_SLOTS):
            word = out[at + slot]
            if slot < WORD_SLOTS:
                out[slot] = words[base + word] if word > 0 else -1
            out[at + slot] = tags[base + word] if word > 0 else ROOT_TAG if word == 0 else -1

        at = FEATURE_COUNT - COUNT_SLOTS
        out[at] = _bucketize_distance(w0 - w1) if w1 > 0 else -1
        out[at + 1] = _bucketize_distance(b0 - w0) if b0 > 0 else -1
        out[at + 2] = _bucketize_distance(length + 1 - table[s0, NEXT_WORD])
        counts = (
            table[s0, LEFT_COUNT],
            table[s0, RIGHT_COUNT],
            table[s1, LEFT_COUNT],
            table[s1, RIGHT_COUNT],
        )
        for slot in range(4):
            out[at + 3 + slot] = min(counts[slot], 5) - 1


@light_kernel(lambda table, sentences: FIELD_COUNT * sentences)
def initialize_states(table: Any, sentences: int) -> None:
    """Write the initial state of each sentence to the rows after NULL_ROW."""
    for sentence in range(sentences):
        _initialize_state(table, 1 + sentence, sentence)


@light_kernel(lambda table, used, states, totals, scores, *_: 4 * scores.size)
def advance_beams(
    table: Any,
    used: int,
    states: Any,
    totals: Any,
    scores: Any,
    offsets: Any,
    label_mask: Any,
    constraints: Any,
    beam: int,
    new_totals: Any,
    choices: Any,
) -> int:
    """Write each sentence's `beam` best successor states from row `used`, and return their count.

    A sentence's `states` are adjacent. `constraints` is empty, or [tokens, 3]: the required head
    and label (or -1), and the number of required dependents.
    """
    count = index = 0
    moves = scores.shape[1]
    while index < len(states):
        sentence, first, size = table[states[index], SENTENCE], count, 0
        base, length = offsets[sentence] - 1, offsets[sentence + 1] - offsets[sentence]
        worst = 0.0
        while index < len(states) and table[states[index], SENTENCE] == sentence:
            state = states[index]
            for move in range(moves):
                total = totals[index] + scores[index, move]
                if size == beam and not total > worst:
                    continue
                if not _is_allowed(table, state, move, length, label_mask):
                    continue
                if len(constraints) and move >= FIRST_ARC:
                    total -= VIOLATION_PENALTY * _count_violations(
                        table, state, move, constraints, base
                    )
                    if size == beam and not total > worst:
                        continue
                size = min(size + 1, beam)
                at = first + size - 1
                while at > first and total > new_totals[at - 1]:
                    new_totals[at], choices[at] = new_totals[at - 1], choices[at - 1]
                    at -= 1
                new_totals[at], choices[at] = total, index * moves + move
                worst = new_totals[first + size - 1]
            index += 1
        for at in range(first, first + size):
            new = used + at
            _apply_move(table, states[choices[at] // moves], choices[at] % moves, new)
            if len(constraints) and table[new, MOVE] >= FIRST_ARC:
                required_head = constraints[base + _get_popped_word(table, new), FIXED_HEAD]
                table[new, SATISFIED_COUNT] += required_head == table[new, WORD]
        count += size
    return count


@inlined
def _count_violations(table: Any, state: int, move: int, constraints: Any, base: int) -> Any:
    """Count a wrong head, a wrong label, and the required dependents that the popped word lacks."""
    below = table[state, BELOW]
    head = table[below if _is_right_arc(move) else state, WORD]
    item = state if _is_right_arc(move) else below
    token = base + table[item, WORD]
    violations = constraints[token, FIXED_DEPENDENTS] - table[item, SATISFIED_COUNT]
    violations += constraints[token, FIXED_HEAD] >= 0 and constraints[token, FIXED_HEAD] != head
    return violations + (
        constraints[token, FIXED_LABEL] >= 0 and constraints[token, FIXED_LABEL] != _get_label(move)
    )


@light_kernel(lambda *arguments: 8 * len(arguments[-1]))
def read_arcs(table: Any, ends: Any, starts: Any, heads: Any, labels: Any) -> None:
    """Fill `heads` and `labels` from index starts[i] with the arcs of the final state ends[i]."""
    for index in range(len(ends)):
        row = ends[index]
        while row != NULL_ROW:
            if table[row, MOVE] >= FIRST_ARC:
                token = starts[index] + _get_popped_word(table, row) - 1
                heads[token], labels[token] = table[row, WORD], _get_label(table[row, MOVE])
            row = table[row, PREVIOUS]


@kernel
def run_oracle(table: Any, heads: Any, labels: Any, offsets: Any, work: Any) -> int:
    """Write the derivation of each tree to `table`. Return the row count, or 0 if it is full.

    It swaps lazily (Nivre, Kuhlmann and Hall 2009): a first pass without swaps finds the maximal
    projective components, and no word is swapped into one. `work` is [6, max length + 1].
    """
    used, children, rank, component = 1, work[0], work[1], work[2]
    for sentence in range(len(offsets) - 1):
        base, length = offsets[sentence] - 1, offsets[sentence + 1] - offsets[sentence]
        _compute_projective_order(heads, base, length, work)
        for may_swap in range(2):
            state = used
            if state >= len(table):
                return 0
            _initialize_state(table, state, sentence)
            while state == used or table[state, WORD] != 0:
                below = table[state, BELOW]
                s0, s1 = table[state, WORD], table[below, WORD]
                b0 = _get_buffer_word(table, state, 0, length)
                if (
                    s1 > 0
                    and heads[base + s1] == s0
                    and _count_children(table, below) == children[s1]
                ):
                    move = FIRST_ARC + 2 * labels[base + s1]
                elif (
                    s0 > 0
                    and heads[base + s0] == s1
                    and _count_children(table, state) == children[s0]
                ):
                    move = FIRST_ARC + 2 * labels[base + s0] + 1
                elif (
                    may_swap
                    and s1 > 0
                    and rank[s0] < rank[s1]
                    and (b0 < 0 or component[s0] != component[b0])
                ):
                    move = SWAP
                elif b0 > 0:
                    move = SHIFT
                else:
                    break
                if state + 1 >= len(table):
                    return 0
                _apply_move(table, state, move, state + 1)
                state += 1
            if table[state, WORD] == 0:
                break
            for row in range(state, used, -1):  # a head is attached after its dependents
                if table[row, MOVE] >= FIRST_ARC:
                    component[_get_popped_word(table, row)] = component[table[row, WORD]]
        used = state + 1
    return used


@inlined
def _count_children(table: Any, item: int) -> Any:
    return table[item, LEFT_COUNT] + table[item, RIGHT_COUNT]


@inlined
def _compute_projective_order(heads: Any, base: int, length: int, work: Any) -> None:
    """Fill `work` with each word's child count and its rank in the projective order."""
    children, rank, component, size, filled = work[0], work[1], work[2], work[3], work[4]
    offset = work[5]  # of a word's subtree within its head's
    for word in range(length + 1):
        children[word] = size[word] = filled[word] = 0
        component[word] = word
    for word in range(1, length + 1):
        children[heads[base + word]] += 1
        ancestor = np.int64(word)
        while ancestor:
            size[ancestor] += 1
            ancestor = heads[base + ancestor]
    for word in range(1, length + 1):
        rank[word], head = filled[word], heads[base + word]
        filled[word] += 1
        offset[word] = filled[head]
        filled[head] += size[word]
    for word in range(1, length + 1):
        ancestor = np.int64(word)
        while ancestor:
            rank[word] += offset[ancestor]
            ancestor = heads[base + ancestor]


@kernel
def accumulate_slot_rows(table: Any, features: Any, first: int, sums: Any) -> None:
    """Add table[features[i, first + k], k] to sums[i] for each slot k, skipping features of -1."""
    for index in range(len(features)):
        for slot in range(table.shape[1]):
            value = features[index, first + slot]
            if value >= 0:
                for column in range(table.shape[2]):
                    sums[index, column] += table[value, slot, column]


@kernel
def accumulate_slot_gradients(table: Any, features: Any, first: int, gradients: Any) -> None:
    """Add the gradient of `accumulate_slot_rows` to `table` [values, slots, size]."""
    for index in range(len(features)):
        for slot in range(table.shape[1]):
            value = features[index, first + slot]
            if value >= 0:
                for column in range(table.shape[2]):
                    table[value, slot, column] += gradients[index, column]
