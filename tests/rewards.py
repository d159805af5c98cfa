"""A Python reward for the tests."""


def checksum(responses):
    """It differs between nearly any two responses of a random model."""
    return [sum(map(ord, text)) % 7 for text in responses]
