"""Aids for small models, and above all for those that start from random weights.

The papers use none of them. Other packages import only `hook`, and with default settings it
changes nothing.
"""
