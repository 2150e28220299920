"""``review.html``: one file that holds an audit's suspects, their images, a script and a style."""
