"""Internal. Manifold-constrained hyper-connections (mHC)."""
