"""How an update moves a network. A rule is a module with two functions.

``scratch(lesson, pool)`` cuts its own arrays from the pool, and returns them and the rest.
``step(lesson, own, work, examples, turn)`` finds the gradient in `work`, and moves `work.theta`.
It returns the value of a `spec.Code`, and must leave θ as it was unless that is SOUND.
"""
