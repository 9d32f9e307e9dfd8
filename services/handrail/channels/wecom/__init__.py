"""Implements WeCom's three channels: a self-built app, a smart robot and a group's webhook."""
