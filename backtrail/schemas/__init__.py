"""The stored formats and the pure functions over them. Imports no other part of Backtrail but its errors."""
