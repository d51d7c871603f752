"""Sphinx's settings. `build.py` gathers the pages that it reads."""

import importlib.metadata

project = html_title = "jaxscore"
release = importlib.metadata.version("jaxscore")
extensions = ["myst_parser", "sphinx_copybutton", "hooks"]

myst_enable_extensions = ["attrs_block", "dollarmath", "html_image", "deflist"]
myst_dmath_double_inline = True
myst_fence_as_directive = ["math"]
myst_heading_anchors = 6
smartquotes = False  # They would turn `--slow` in a heading, or a prime, into something else.

add_module_names = True
maximum_signature_line_length = 72
toc_object_entries_show_parents = "hide"
copybutton_exclude = ".linenos, .gp, .go"

html_theme = "furo"
html_math_renderer = "mathml"
html_static_path = ["static"]
html_css_files = ["site.css"]
html_copy_source = html_show_copyright = html_domain_indices = html_scaled_image_link = False
pygments_style = "default"
