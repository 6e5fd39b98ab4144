"""Shapes, layouts, dtypes and the views, with no memory behind them."""
