"""The reward of the timed runs, for atoll and its peer alike."""


def score(completion: str, row: dict[str, str]) -> float:
    """With a little for variety of words, so that no group is tied. atoll would skip the passes of one that is."""
    words = completion.split()
    return (row["answer"].rpartition(" ")[2] in completion) + 0.1 * len(set(words)) / (len(words) + 1)
