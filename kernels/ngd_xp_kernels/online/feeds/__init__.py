"""Where an update's examples come from. A feed is a module with these functions.

``scratch(lesson, form, pool)`` cuts its own arrays from the pool, and returns them and the rest.
``supply(lesson, form, source, own, work, run, update)`` returns the `Examples` of an update.
``complete``, with the same arguments, may finish their inputs once the errors are known.
``tidy(lesson, form, own, work, memory, update)`` follows the step.

`form` holds sizes, which a driver may compile in, and `source` holds arrays.
"""
