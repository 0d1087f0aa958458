"""The recipes' names. Their arithmetic is in src/format/arithmetic.h and docs/numerics.md."""

import math

# Each with its published clamp, in the order of mxfour::Recipe.
LIMITS = {
    "gpt-oss": 7.0,
    "deepseek-v4": 10.0,
    "deepseek-v4.1": 10.0,
    "deepseek-no-qdq": 10.0,
    "silu": math.inf,
}

QDQ_BLOCKS = {"deepseek-v4": 128, "deepseek-v4.1": 32}


def weighs_activation(recipe: str) -> bool:
    """Whether the routing weight comes before the down projection."""
    return recipe.startswith("deepseek")


def resolve_limit(recipe: str, limit: float | None) -> float:
    """Checks a recipe and its clamp, and fills in the default."""
    if recipe not in LIMITS:
        raise ValueError(f"recipe must be one of {', '.join(LIMITS)}, got {recipe!r}")
    if limit is None:
        return LIMITS[recipe]
    if recipe == "silu" and limit != math.inf:
        raise ValueError(
            f"limit must be left out for the silu recipe, which has no clamp, got {limit}"
        )
    if not limit > 0:
        raise ValueError(f"limit must be positive, got {limit}")
    return float(limit)
