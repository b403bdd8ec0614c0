"""What outlives a job's end, and how ``distribute(..., resume=True)`` takes it over.

`collecting` has each worker set its part aside as one of `remnants`. `salvage` lists and reads
those from any trainer, and `takeover` moves them into a new job.
"""
