"""Predicting where charged particles will be."""
