"""`make docs` builds the manual. The reference comes from the docstrings."""

import fastnorm

project = "fastnorm"
release = fastnorm.__version__
extensions = ["myst_parser", "sphinx.ext.autodoc", "sphinx.ext.napoleon"]
html_theme = "furo"
html_show_copyright = False

myst_heading_anchors = 3
default_role = "py:obj"
autodoc_member_order = "bysource"
autodoc_typehints = "none"  # Each docstring gives the types in words.
napoleon_use_rtype = False
