"""Draws blocks and figures as HTML that works without scripts, which add search and sorting.

No colour is fixed to a theme: all are mixed from the host's text colour. No element has an `id` or
a `style`, so reports can share a notebook, and a page's policy can forbid inline styles.
"""

from paramtree._rendering.html.document import fragment, page

__all__ = ["fragment", "page"]
