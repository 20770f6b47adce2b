"""Builders that turn a resource into plain data. They use no API client."""
