"""Families with recurrent or convolutional layers beside attention."""
