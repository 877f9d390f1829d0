# The job queues again after its time limit, preemption, a lost node or a crash.
enabled: true
