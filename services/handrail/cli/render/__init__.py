"""Turns tasks and journals into terminal output."""
