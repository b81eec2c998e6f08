"""Fits that read no value, so that they can be traced, batched and differentiated.

They apply the same rules of `_core` as the pipeline does. They cannot check their accuracy
and repeat a step, so they always take the most precise products.
"""
