"""The Python side of the Node.js package: it takes what that package tells it, and passes it to a gateway."""
