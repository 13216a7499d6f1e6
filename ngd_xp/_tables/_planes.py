"""Pairs that defeat the series, integrated on their plane with zᵢ = z and zⱼ = ρz + σy."""

from .._backend import Array, spec
from ._quadrature import Quadrature


def _across(quadrature: Quadrature, slope: Array, offset: Array) -> Array:
    """Means of f, g, gy and g(y² − 1) at h = slope·y + offset, as four columns."""
    backend, xp = quadrature.backend, quadrature.backend.xp

    def integrate(slope: Array, offset: Array) -> Array:
        edges = quadrature.panels(backend.put(spec.CROSS_EDGES), (quadrature.edges, slope, offset))
        y, weights = quadrature.nodes(edges)
        f, g = quadrature.activate(slope[:, None] * y + offset[:, None])
        g = weights * g
        sums = [
            backend.vecdot(weights, f),
            xp.sum(g, axis=1),
            backend.vecdot(g, y),
            backend.vecdot(g, y * y - 1),
        ]
        return xp.stack(sums, axis=1)

    panels = spec.CROSS_EDGES.size + quadrature.edges.shape[0]
    return quadrature.in_slices(integrate, panels * spec.ORDER, (slope, offset))


def integrate_planes(
    quadrature: Quadrature, si: Array, bi: Array, ui: Array, sj: Array, bj: Array, uj: Array
) -> tuple[Array, Array]:
    """For a list of pairs, the entries [i, j] and [j, i] of every table, each (pairs, TABLES)."""
    backend, xp = quadrature.backend, quadrature.backend.xp
    plus, minus = backend.vecdot(ui + uj, ui + uj), backend.vecdot(ui - uj, ui - uj)
    halves = xp.sqrt(xp.stack([plus, minus]) / (plus + minus))
    apart = backend.cast(halves > spec.PARALLEL)
    c, e = xp.unstack(halves * apart)
    over_c, over_e = xp.unstack(apart / (halves + (1 - apart)))
    rho, sigma = c * c - e * e, 2 * c * e

    def integrate(edges: Array, *pair: Array) -> Array:
        si, bi, sj, bj, rho, sigma = (x[:, None] for x in pair)
        z, weights = quadrature.nodes(edges)
        f, g = (weights * x for x in quadrature.activate(si * z + bi))
        lines = (xp.broadcast_to(sj * sigma, z.shape), sj * rho * z + bj)
        inner = _across(quadrature, *(xp.reshape(x, (-1,)) for x in lines))
        f0, g0, g1, g2 = xp.unstack(xp.reshape(inner, (*z.shape, 4)), axis=-1)
        terms = [f * f0, g * f0, g * f0 * z, f * g0, f * (rho * z * g0 + sigma * g1), g * g0]
        terms += [g * g0 * z, g * g1, g * g0 * (z * z - 1), g * g1 * z, g * g2]
        return xp.stack([xp.sum(term, axis=1) for term in terms], axis=1)

    # The mean over y blurs each of unit j's bends by σ.
    blur = (sj * sigma)[:, None, None] * backend.put(spec.CROSS_EDGES)
    blurred = xp.reshape(quadrature.bends[:, None] + blur, (sj.shape[0], -1))
    lines = [(quadrature.edges, si, bi), (quadrature.edges, sj * rho, bj), (blurred, sj * rho, bj)]
    edges = quadrature.panels(quadrature.grid(quadrature.width), *lines)
    arrays = (edges, si, bi, sj, bj, rho, sigma)
    sums = quadrature.in_slices(integrate, edges.shape[1] * spec.ORDER, arrays)
    ff, gf, gfz, fg, fgz, gg, *moments = xp.unstack(sums, axis=1)
    t21, t12, ss, sd, dd = spec.from_plane(c, e, over_c, over_e, *moments)
    return (
        xp.stack([ff, gf, gg, gfz - rho * sj * gg, t21, ss, sd, dd], axis=1),
        xp.stack([ff, fg, gg, fgz - rho * si * gg, t12, ss, -sd, dd], axis=1),
    )
