"""The side of the port that lets every call through, and writes down what happened."""
